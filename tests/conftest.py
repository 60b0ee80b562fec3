from tests.redis_server import redis_server  # noqa: F401
from tests.stores import any_store, shared_spec  # noqa: F401
