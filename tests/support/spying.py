"""Recording the calls of a function, which still runs. Each list grows as the calls are made."""


def record_results(monkeypatch, owner, name):
    results = []
    original = getattr(owner, name)

    def recording(*arguments, **keywords):
        result = original(*arguments, **keywords)
        results.append(result)
        return result

    monkeypatch.setattr(owner, name, recording)
    return results


def record_argument(monkeypatch, owner, name, index):
    """A method's `self` is argument 0."""
    values = []
    original = getattr(owner, name)

    def recording(*arguments, **keywords):
        values.append(arguments[index])
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recording)
    return values
