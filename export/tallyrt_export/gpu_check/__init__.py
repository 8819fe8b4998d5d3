"""`make gpu-check`: what only a GPU can show. It needs torch, cuda-bindings and NVRTC, and no network."""
