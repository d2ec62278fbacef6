"""One HTML file that shows how runs went."""
