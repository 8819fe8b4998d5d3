"""Count frames that a PyCUDA application keeps on the GPU.

python examples/pycuda_frames.py bundles/gaunet frame1.jpg frame2.jpg
"""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  # not pycuda.autoinit, whose context is not the one that TensorRT uses
from PIL import Image
from pycuda import driver, gpuarray

import tallyrt

bundle_path, *image_paths = sys.argv[1:]
counter = tallyrt.load(bundle_path, "tensorrt")
stream = driver.Stream()
for path in image_paths:
    pixels = np.array(Image.open(path).convert("RGB"))
    frame = gpuarray.to_gpu_async(pixels, stream=stream)  # in place of your decoder or kernels
    result = counter.count(tallyrt.DeviceImage(frame, stream))  # synchronizes with this stream only
    print(f"{path}: {result.count:.1f}")
