"""From files to blocks of rows."""
