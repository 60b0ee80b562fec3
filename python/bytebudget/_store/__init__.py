"""Where checkpoints, learned limits and usage are kept: memory, a SQLite file or Redis."""

from bytebudget._records import Kind
from bytebudget._store.front import Store
from bytebudget._store.ledger import Row
from bytebudget._store.opening import open_store
from bytebudget.errors import StoreError

__all__ = ["Kind", "Row", "Store", "StoreError", "open_store"]
