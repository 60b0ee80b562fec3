"""One module for each kind of client. It wraps that client, and reads its replies and streams.

None of them imports an SDK.
"""
