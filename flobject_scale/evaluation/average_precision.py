"""Boxes against true ones, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def box_record(image: int, class_id: int, box: Sequence[float], ignored: bool = False) -> dict[str, Any]:
    """Return a COCO annotation. An ignored one gets an area outside the range that pycocotools is asked for."""
    return {"image_id": image, "category_id": class_id, "bbox": list(box), "area": -1 if ignored else box[2] * box[3]}


def precisions(
    truths: list[dict[str, Any]], detections: list[dict[str, Any]], images: int, ids: list[int]
) -> np.ndarray:
    """Return (classes, 101) precisions at evenly spaced recalls and an IoU of 0.5, from `box_record`s."""

    def coco(records: list[dict[str, Any]]) -> COCO:
        result = COCO()
        result.dataset = {
            "images": [{"id": number} for number in range(images)],
            "categories": [{"id": class_id} for class_id in ids],
            "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
        }
        result.createIndex()
        return result

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco(truths), coco(detections), "bbox")
        evaluation.params.iouThrs = np.array([0.5])
        evaluation.params.maxDets = [100]
        evaluation.params.areaRng = [[0, np.inf]]
        evaluation.params.areaRngLbl = ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    # The axes are IoU threshold, recall, class, range of areas and limit on detections.
    by_class = evaluation.eval["precision"][0, :, :, 0, 0].T
    sorted_ids = list(evaluation.params.catIds)
    return by_class[[sorted_ids.index(class_id) for class_id in ids]]
