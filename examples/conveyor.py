"""Count parts on a conveyor with a saved prompt. If the camera is faster than the model, the newest frame is counted.

tallyrt count belt.jpg --model bundles/geco --box 305,16,365,72 --save-prompt parts.prompt
python examples/conveyor.py bundles/geco parts.prompt /dev/video0
"""

import sys

import tallyrt

bundle_path, prompt_file, camera = sys.argv[1:]
counter = tallyrt.load(bundle_path)
prompt = tallyrt.Prompt.load(prompt_file)
for frame in tallyrt.stream(counter, camera, prompt=prompt):
    if frame.error:
        print(frame.error, file=sys.stderr)
    else:
        print(f"frame {frame.index}: {frame.result.count}", flush=True)
