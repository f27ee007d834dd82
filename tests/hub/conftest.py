from tests.hub.mock_hub import client, client_process, hub  # noqa: F401
