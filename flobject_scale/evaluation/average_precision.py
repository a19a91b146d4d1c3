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


def precisions(truths: list[dict[str, Any]], guesses: list[dict[str, Any]], images: int, ids: list[int]) -> np.ndarray:
    """Return the precision at each level of recall, (classes, 101)."""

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
        judge = COCOeval(coco(truths), coco(guesses), "bbox")
        judge.params.iouThrs, judge.params.maxDets = np.array([0.5]), [100]
        judge.params.areaRng, judge.params.areaRngLbl = [[0, np.inf]], ["all"]
        judge.evaluate()
        judge.accumulate()
    return judge.eval["precision"][0, :, :, 0, 0].T[[list(judge.params.catIds).index(class_id) for class_id in ids]]
