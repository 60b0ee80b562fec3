"""Policy. Nothing here touches the store, a picture, a socket or a thread."""
