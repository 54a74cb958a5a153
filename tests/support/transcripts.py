"""Looking at transcripts."""


def words(messages):
    """Each message's first text, or the name of its first call."""
    return [block.get("text", block.get("name")) for block in (message["content"][0] for message in messages)]


def in_pages(store, session_id, chance):
    """The transcript, put together from pages of random lengths."""
    found = []
    while page := store.transcript(session_id, last=chance.randrange(1, 30), before=found[0]["id"] if found else None):
        found = page + found
    return found
