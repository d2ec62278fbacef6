"""How workers find and reach each other, and agree on who they are."""
