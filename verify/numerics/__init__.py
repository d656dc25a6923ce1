"""The pass rule: the right answers for a case, and how results are compared with them."""
