"""Count the people in each frame of a video, in total and inside each region.

echo '{"gate": [[0, 200], [400, 200], [400, 720], [0, 720]]}' > regions.json
python examples/crowd_video.py bundles/gaunet square.mp4 regions.json
"""

import sys

import tallyrt

bundle_path, video_path, regions_file = sys.argv[1:]
counter = tallyrt.load(bundle_path)
regions = tallyrt.load_regions(regions_file)
for frame in tallyrt.stream(counter, video_path):
    result = frame.result  # raises if the frame could not be decoded or counted
    region_counts = (f"{name} {region.count(result):.1f}" for name, region in regions.items())
    print(f"{frame.time:.2f} s: {result.count:.1f}", *region_counts, sep=", ")
