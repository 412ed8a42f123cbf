def variety(prompt, reply, colour):
    """Varies from one reply to the next, even for a model that writes noise."""
    return sum(map(ord, reply)) % 7 + (colour in reply)
