"""Which of the user's content the model has yet to see. That is never given up."""

from bytebudget._formats.draft import Path
from bytebudget._formats.media import Media
from bytebudget._request.index import Index


def is_newest(history: Index, media: Media, old_parts: int = 0) -> bool:
    """Whether it is in the user's newest message, and the model has not answered that."""
    if not media.from_user or media.path[0] < history.answered:
        return False
    is_old = old_parts and media.path < moved_on(history, [], old_parts)
    return not is_old and "user" not in history.roles[media.path[0] + 1 :]


def moved_on(history: Index, rejected_at: list[int], old_parts: int) -> Path:
    """The place before which the user's content may be cut if it cannot fit.

    One later user message does not show that the user has moved on, since an attachment and its
    question often come as two. It does after a rejection, or once the model has replied to it.
    """
    if old_parts:
        return len(history.messages) - 1, history.format.content_key, old_parts
    users = (at for at in reversed(range(len(history.roles))) if history.roles[at] == "user")
    last, before_last = next(users, 0), next(users, 0)
    if last < history.answered:
        return (last,)
    return (max([before_last, *(end for end in rejected_at if end <= last)]),)
