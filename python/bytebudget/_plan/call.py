"""One guarded call: the facts that hold from its start to its end."""

from msgspec import Struct

from bytebudget._config.settings import Settings
from bytebudget._records.keys import Keys
from bytebudget._request.endpoint import Endpoint
from bytebudget._request.index import Index
from bytebudget._request.kinds import Request

_SHORT_BYTES = 16_000


class Call(Struct, frozen=True):
    endpoint: Endpoint
    request: Request
    index: Index
    settings: Settings
    """As configured."""
    provider: str | None
    keys: Keys
    names_user: bool
    length: int
    """How many messages follow the system prompt."""

    def position(self, stored: int) -> int:
        """Records count from the end of the system prompt, whose length may change."""
        return self.index.system_count + stored

    def stored(self, position: int) -> int:
        return position - self.index.system_count

    @property
    def minds_window(self) -> bool:
        """An agent that manages its own window has to hear of an overflow, or it never compacts."""
        is_asked_to = self.settings.window or self.settings.strategy != "offload"
        return bool(is_asked_to) or not self.endpoint.has_own_window

    @property
    def is_short(self) -> bool:
        """Whether many users could send these very messages, as they do "Hi"."""
        return sum(self.index.sizes[self.index.system_count :]) < _SHORT_BYTES
