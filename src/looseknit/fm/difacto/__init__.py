"""DiFacto's command line, translated."""
