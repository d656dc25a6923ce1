"""`kernvet run` and `kernvet export`: cases that come from files, or go to them."""
