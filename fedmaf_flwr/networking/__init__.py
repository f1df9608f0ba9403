"""What a hub and a site share: keys, TLS, their messages, and Flower's private API."""

import os

# Flower reads these at import time, and by default contacts its own servers.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
