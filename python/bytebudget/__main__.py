from bytebudget.cli import main

main()
