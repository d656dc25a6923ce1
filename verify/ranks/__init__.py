"""The processes in which kernels run. Nothing here may import torch at package level: the server starts first."""
