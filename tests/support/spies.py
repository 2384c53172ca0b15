"""Recording the calls of a method."""


def spy_on_method(monkeypatch, owner, name, callback):
    """Calls `note` with the arguments of every call of a method, and collects what it returns."""
    messages, method = [], getattr(owner, name)

    def record_call(*arguments):
        messages.append(callback(*arguments))
        return method(*arguments)

    monkeypatch.setattr(owner, name, record_call)
    # A script would record the spy as a fork's method.
    definitions = getattr(owner.__init__, "__globals__", {}).get("ORIGINAL_DEFINITIONS", {})
    if (key := f"{owner.__name__}.{name}") in definitions:
        monkeypatch.setitem(definitions, key, record_call)
    return messages
