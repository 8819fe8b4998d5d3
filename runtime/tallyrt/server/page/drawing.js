// Drawing boxes and masks, in pixels of the upright image.

const MAX_CANVAS_SIDE = 2048;

const selectColor = (index) => `hsl(${(index * 222.5) % 360} 90% 58%)`;

/** Replace the children of an SVG group with one rectangle per [x1, y1, x2, y2] box. */
export function drawBoxes(group, boxes, useColors) {
  group.replaceChildren();
  boxes.forEach(([x1, y1, x2, y2], index) => {
    const rect = document.createElementNS(group.namespaceURI, "rect");
    const attributes = { x: x1, y: y1, width: x2 - x1, height: y2 - y1 };
    if (useColors) attributes.stroke = selectColor(index);
    for (const [name, value] of Object.entries(attributes)) rect.setAttribute(name, value);
    group.append(rect);
  });
}

/** Draw masks in COCO's RLE: alternating background and foreground run lengths, in column-major order. */
export function drawMasks(canvas, masks, { width, height }) {
  const scale = Math.min(1, MAX_CANVAS_SIDE / Math.max(width, height));
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  context.globalAlpha = 0.4;
  masks.forEach(({ counts }, index) => {
    context.beginPath();
    let offset = 0;
    counts.forEach((length, runIndex) => {
      const end = offset + length;
      while (runIndex % 2 && offset < end) {
        const row = offset % height, segmentLength = Math.min(end - offset, height - row);
        context.rect((offset - row) / height, row, 1, segmentLength);
        offset += segmentLength;
      }
      offset = end;
    });
    context.fillStyle = selectColor(index);
    context.fill();
  });
}
