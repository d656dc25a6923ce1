"""`swiglu` and `swiglu_quant`."""
