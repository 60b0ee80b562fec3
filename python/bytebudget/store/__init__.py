"""Where checkpoints, learned limits and usage are kept: memory, a SQLite file or Redis."""

from bytebudget.store.backend import Kind, StoreError
from bytebudget.store.front import Store
from bytebudget.store.ledger import Row
from bytebudget.store.opening import open_store

__all__ = ["Kind", "Row", "Store", "StoreError", "open_store"]
