"""Readers for labelled images and for text. Importing this package does not import PyTorch."""

from lightloom.data._dataset import DataError, Dataset, LabelledImages
from lightloom.data._dataset import find_class_name as find_class_name
from lightloom.data._dataset import select_classes as select_classes
from lightloom.data._files import check_file_size as check_file_size
from lightloom.data._files import get_unpacked_name as get_unpacked_name
from lightloom.data._files import list_visible_entries as list_visible_entries
from lightloom.data._files import read_unpacked as read_unpacked
from lightloom.data._fingerprints import Fingerprints as Fingerprints
from lightloom.data._fingerprints import find_training_copies as find_training_copies
from lightloom.data._images import list_image_files as list_image_files
from lightloom.data._images import read_images
from lightloom.data._load import check_source as check_source
from lightloom.data._load import load_dataset
from lightloom.data._named import DIGITS
from lightloom.data._pixels import Background as Background
from lightloom.data._text import read_records as read_records
from lightloom.data._text import read_text

__all__ = [
    "DIGITS",
    "DataError",
    "Dataset",
    "LabelledImages",
    "load_dataset",
    "read_images",
    "read_text",
]
