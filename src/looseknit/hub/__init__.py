"""Running a hub: its keys, its members, and its nats-server. Imports no torch."""
