"""How bytes get from one worker to another."""
