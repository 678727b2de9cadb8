def pytest_ignore_collect(config):
    """All these tests are slow, and temporalio takes a second to import just to deselect them."""
    return config.option.markexpr == "not slow" or None
