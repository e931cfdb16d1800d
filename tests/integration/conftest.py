from tests.integration.subjects import subject  # noqa: F401
