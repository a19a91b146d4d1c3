"""Import labelled images, carry their labels over to every shot, and count the shots of each class.

ray job submit --working-dir jobs -- python label_corpus.py s3://stores/main s3://labels/coco.json s3://labels/images
"""

import argparse

from flobject_scale import open_store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("annotations")
    parser.add_argument("images")
    parser.add_argument("--task", choices=["parse", "detect"], help="by default, the one that suits the labels")
    options = parser.parse_args()

    store = open_store(options.store)
    store.import_labels(options.annotations, options.images)
    store.annotate(options.task)
    for count in store.labels():
        print(f"{count.label}: {count.shots} shots")


if __name__ == "__main__":
    main()
