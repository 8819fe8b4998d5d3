"""Writes the same labels in each format.

`labels` is {image name: [(class name, (x1, y1, x2, y2))]}. Each writer returns the path of its first label file.
"""

import json
import os

from PIL import Image

from tallyrt.datasets import read_dataset

IMAGE_SIZE = IMAGE_WIDTH, IMAGE_HEIGHT = 64, 48
CLASS_NAMES = ["no", "red cell", "épi"]  # YAML would read the first as false
_FIRST_CATEGORY_ID = 7  # so that a COCO id is not the class's index


def write_text(path, text):
    """Write UTF-8 without newline translation, create the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_blank_image(path, color="black"):
    """Write an image of `IMAGE_SIZE`, create the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", IMAGE_SIZE, color).save(path)
    return path


def convert_to_xywh(box):
    """Convert (x1, y1, x2, y2) to COCO's [x, y, width, height]."""
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_coco(root, labels, image_directory="images", label_file="annotations.json"):
    """Write a COCO data set. Each image also gets a crowd annotation, which the reader must ignore."""
    category_ids = {name: index for index, name in enumerate(CLASS_NAMES, start=_FIRST_CATEGORY_ID)}
    images, annotations = [], []
    for image_id, (image_name, objects) in enumerate(labels.items()):
        write_blank_image(root / image_directory / image_name)
        images.append({"id": image_id, "file_name": image_name, "width": IMAGE_WIDTH, "height": IMAGE_HEIGHT})
        annotations.append(
            {"image_id": image_id, "category_id": _FIRST_CATEGORY_ID, "bbox": [0, 0, 9, 9], "iscrowd": 1}
        )
        annotations += [
            {"image_id": image_id, "category_id": category_ids[class_name], "bbox": convert_to_xywh(box)}
            for class_name, box in objects
        ]
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    content = {"categories": categories, "images": images, "annotations": annotations}
    return write_text(root / label_file, json.dumps(content))


def write_voc(root, labels, image_directory="JPEGImages", label_directory="Annotations"):
    """Write a Pascal VOC data set. Each object also gets a <part>, which the reader must ignore."""
    for image_name, objects in labels.items():
        image_path = write_blank_image(root / image_directory / image_name)
        text = f"<size><width>{IMAGE_WIDTH}</width><height>{IMAGE_HEIGHT}</height></size>\n"
        for class_name, (x1, y1, x2, y2) in objects:
            bounds = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
            text += f"<object><name>{class_name}</name><part><bndbox/></part><bndbox>{bounds}</bndbox></object>\n"
        write_text(root / label_directory / f"{image_path.stem}.xml", f"<annotation>{text}</annotation>")
    return min((root / label_directory).glob("*.xml"))


def write_yolo(root, labels, image_directory="images", label_directory="labels", polygons=False):
    """Write a YOLO data set. With `polygons`, each box is a polygon of its corners."""
    write_text(root / "data.yaml", f"names: [{', '.join(CLASS_NAMES)}]\n")
    for image_name, objects in labels.items():
        image_path = write_blank_image(root / image_directory / image_name)
        text = ""
        for class_name, box in objects:
            x1, y1, x2, y2 = (coordinate / side for coordinate, side in zip(box, IMAGE_SIZE * 2, strict=True))
            row = (x1, y1, x2, y1, x2, y2, x1, y2) if polygons else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
            text += f"{CLASS_NAMES.index(class_name)} {' '.join(f'{value:.6f}' for value in row)}\n"
        write_text(root / label_directory / f"{image_path.stem}.txt", text)
    return min((root / label_directory).glob("*.txt"))


def write_cvat(root, labels, image_directory="images"):
    """Write a "CVAT for images" export. Each image also gets a <tag>, which the reader must ignore."""
    text = ""
    for image_name, objects in labels.items():
        write_blank_image(root / image_directory / image_name)
        text += f'<image name="{image_name}" width="{IMAGE_WIDTH}" height="{IMAGE_HEIGHT}"><tag label="no"/>\n'
        for class_name, (x1, y1, x2, y2) in objects:
            text += f'<box label="{class_name}" occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>\n'
        text += "</image>\n"
    return write_text(root / "annotations.xml", f"<annotations><version>1.1</version>{text}</annotations>")


def write_labelme(root, labels, image_directory=".", label_directory="."):
    """Write LabelMe files. Each rectangle is drawn from its bottom right corner."""
    for image_name, objects in labels.items():
        image_path = write_blank_image(root / image_directory / image_name)
        shapes = [
            {"label": class_name, "points": [box[2:], box[:2]], "group_id": None, "shape_type": "rectangle"}
            for class_name, box in objects
        ]
        relative_path = os.path.relpath(image_path, root / label_directory).replace("/", "\\")
        content = {"shapes": shapes, "imagePath": relative_path, "imageWidth": IMAGE_WIDTH, "imageHeight": IMAGE_HEIGHT}
        write_text(root / label_directory / f"{image_path.stem}.json", json.dumps(content))
    return min((root / label_directory).glob("*.json"))


def create_label_studio_result(region_id, result_type, **value):
    """Return one entry of a Label Studio annotation's `result`."""
    size = {"original_width": IMAGE_WIDTH, "original_height": IMAGE_HEIGHT}
    return {"id": region_id, "type": result_type, "from_name": "label", "value": value, **size}


def write_label_studio(root, labels):
    """Write a Label Studio JSON export, and the images under the names that they had before the upload."""
    tasks = []
    for image_name, objects in labels.items():
        write_blank_image(root / "images" / image_name)
        results = []
        for index, (class_name, box) in enumerate(objects):
            percentages = (100 * value / side for value, side in zip(convert_to_xywh(box), IMAGE_SIZE * 2, strict=True))
            value = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
            results.append(create_label_studio_result(index, "rectanglelabels", rectanglelabels=[class_name], **value))
        tasks.append({"annotations": [{"result": results}], "data": {"image": f"/data/upload/3/0a1b2c3d-{image_name}"}})
    return write_text(root / "project-3.json", json.dumps(tasks))


def read_counts(*arguments):
    """Return (image name, class, object count) for each sample of `read_dataset(*arguments)`."""
    return [(sample.path.name, sample.category, len(sample.points)) for sample in read_dataset(*arguments)]


def write_csv_points(root, labels):
    """Write a CSV data set of the boxes' centers."""
    text = "image,x,y,class\n"
    for image_name, objects in labels.items():
        write_blank_image(root / "images" / image_name)
        rows = [f"{image_name},{(x1 + x2) / 2},{(y1 + y2) / 2},{name}\n" for name, (x1, y1, x2, y2) in objects]
        text += "".join(rows) or f"{image_name},,,\n"
    return write_text(root / "points.csv", text)
