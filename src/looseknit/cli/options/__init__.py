"""Groups of options. Settings take time to define, so a command imports only its own."""
