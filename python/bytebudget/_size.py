"""The sampled size of a request."""

from bytebudget import _core


def estimate(
    request: object,
    /,
    *,
    ensure_ascii: bool = False,
    separators: tuple[str, str] = (",", ":"),
    remote_image_bytes: int = 0,
) -> int:
    """The size in bytes of `request` as JSON, from samples, leaning high. Small ones are exact.

    Args:
        ensure_ascii: As in `json.dumps`.
        separators: As in `json.dumps`.
        remote_image_bytes: What to count for each remote image in place of its URL, where
            something further on will inline it.
    """
    size = _core.estimate(request, ensure_ascii=ensure_ascii, separators=separators)
    if remote_image_bytes:
        from bytebudget._formats import remote_images

        size += sum(remote_image_bytes - len(url) for url in remote_images(request))
    return size
