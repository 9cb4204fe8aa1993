"""Reading image files, singly and from class directories."""

import gzip
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from lightloom.data import DataError, _files, list_image_files, load_dataset, read_images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)
IMAGE_16_BIT = Image.fromarray(PIXELS.astype(np.uint16) * 257)
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[ExifTags.Base.Orientation] = 6


def build_drawing(ink, opacity):
    return Image.fromarray(np.dstack([np.full_like(opacity, ink)] * 3 + [opacity]))


def write_class_directories(directory, classes=("cat", "dog"), count=3, image=IMAGE):
    for name in classes:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            image.save(directory / name / f"{index}.png")


EQUIVALENT_FILES = {
    "grey.png": (IMAGE, {}),
    "colour.PNG": (IMAGE.convert("RGB"), {}),
    # Median cut keeps these few colours exactly. Pillow's default, the octree, merges some.
    "palette.png": (IMAGE.convert("RGB").quantize(method=Image.Quantize.MEDIANCUT), {}),
    "opaque.png": (IMAGE.convert("LA"), {}),
    "16-bit.png": (IMAGE_16_BIT, {}),
    "16-bit.tiff": (IMAGE_16_BIT, {}),
    "16-bit.pgm": (IMAGE_16_BIT.convert("I"), {}),
    "black ink.png": (build_drawing(0, 255 - PIXELS), {}),
    "white ink.png": (build_drawing(255, PIXELS), {}),
    "rotated.png": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF}),
    "rotated.tiff": (IMAGE.convert("RGB").rotate(90, expand=True), {"exif": ROTATED_EXIF}),
    "rotated.jpg": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF, "quality": 100}),
    "cmyk.jpg": (IMAGE.convert("CMYK"), {"quality": 100}),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_encoding_gives_the_same_image_singly_and_in_a_dataset(tmp_path, name):
    image, options = EQUIVALENT_FILES[name]
    for path in (tmp_path / label / f"{index}{name}" for label in "ab" for index in range(2)):
        path.parent.mkdir(exist_ok=True)
        image.save(path, **options)
    (actual,) = read_images([path], (4, 6))
    np.testing.assert_allclose(actual * 255, PIXELS, atol=2.1 if name.endswith("jpg") else 1e-3)
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images[0], actual)


@pytest.mark.parametrize(
    ("image", "key"), [(IMAGE, 1), (IMAGE.convert("P"), 1), (IMAGE_16_BIT, 257)]
)
def test_a_transparent_colour_shows_white(tmp_path, image, key):
    image.save(tmp_path / "a.png", transparency=int(PIXELS[0, 0]) * key)
    expected = np.where(np.equal(PIXELS, PIXELS[0, 0]), 255, PIXELS)
    np.testing.assert_allclose(
        read_images([tmp_path / "a.png"], (4, 6))[0] * 255, expected, atol=1e-3
    )


def test_colour_is_made_grey_and_shrinking_averages(tmp_path):
    stripes = np.zeros((40, 60, 3), np.uint8)
    stripes[:, ::2] = 200, 100, 50
    Image.fromarray(stripes).save(tmp_path / "a.png")
    grey = np.asarray(Image.fromarray(stripes).convert("L")).mean() / 255
    np.testing.assert_allclose(
        read_images([tmp_path / "a.png"], (2, 3)), np.full((1, 2, 3), grey), atol=0.01
    )


def test_class_directories_with_system_files_and_mixed_sizes(tmp_path):
    write_class_directories(tmp_path, ("bus", "train", "été"))
    IMAGE.resize((9, 9)).save(tmp_path / "bus" / "0.png")
    (tmp_path / "bus" / "3.png.gz").write_bytes(
        gzip.compress((tmp_path / "bus" / "1.png").read_bytes())
    )
    for name in (
        ".DS_Store",
        "README.txt",
        "bus/.DS_Store",
        "bus/._0.png",
        "bus/Thumbs.db",
        "bus/notes.txt",
    ):
        (tmp_path / name).write_text("metadata")
    for name in ("__MACOSX", "bus/.ipynb_checkpoints"):
        (tmp_path / name).mkdir()
    dataset = load_dataset(tmp_path)
    assert (dataset.class_names, dataset.image_shape) == (("bus", "train", "été"), (4, 6))
    assert np.bincount(dataset.train.labels).tolist() == [3, 2, 2]
    assert load_dataset(tmp_path, image_size=(3, 2)).image_shape == (3, 2)


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "Val"), ("seg_train", "seg_test")]
)
def test_train_and_test_directories_keep_their_split(tmp_path, train, test):
    write_class_directories(tmp_path / train)
    assert load_dataset(tmp_path).split_seed == 0
    write_class_directories(tmp_path / test, ["dog"], 1, IMAGE.resize((9, 9)))
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), dataset.test.labels.tolist(), dataset.split_seed) == (6, [1], None)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda cat: (cat / "x.heic").write_text("?"), r"x\.heic: not an image"),
        (
            lambda cat: (cat / "1.png").write_bytes((cat / "1.png").read_bytes()[:50]),
            r"1\.png: cannot read",
        ),
        (
            lambda cat: IMAGE.save(cat / "x.gif", save_all=True, append_images=[IMAGE.rotate(180)]),
            r"x\.gif: .*several frames",
        ),
        (lambda cat: IMAGE.convert("F").save(cat / "x.tif"), r"x\.tif: .*no fixed range"),
        (lambda cat: (cat.parent / "cat ").mkdir(), "'cat' and 'cat ' differ only in whitespace"),
        (lambda cat: (cat / "more").mkdir(), "more: not a file"),
        (lambda cat: (cat.parent / "eel").mkdir(), "eel: no images"),
        (
            lambda cat: (
                cat.rename(cat.parent / "train"),
                (cat.parent / "dog").rename(cat.parent / "test"),
            ),
            "each class",
        ),
    ],
)
def test_a_bad_file_or_directory_is_named(tmp_path, corrupt, cause):
    write_class_directories(tmp_path)
    corrupt(tmp_path / "cat")
    with pytest.raises(DataError, match=cause):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_IMAGES", 5), ("MAX_PIXELS", 143), ("MAX_PIXELS_PER_IMAGE", 23)]
)
def test_size_limits_are_enforced(tmp_path, monkeypatch, limit, value):
    write_class_directories(tmp_path)
    monkeypatch.setattr(_files, limit, value)
    with pytest.raises(DataError, match=f"over the limit of {value} "):
        load_dataset(tmp_path)


def test_size_may_be_one_number_and_a_list_may_not_be_one_string(tmp_path):
    write_class_directories(tmp_path, classes=("0", "1", "10"))
    IMAGE.save(file := tmp_path / "a.png")
    assert load_dataset(tmp_path, image_size=3).image_shape == (3, 3)
    assert read_images([file], 3).shape[1:] == (3, 3)
    for size in (0, "3x3", (3, 2.5), (3, 3, 3)):
        with pytest.raises(DataError, match="a height and a width"):
            read_images([file], size)
    with pytest.raises(DataError, match="list of names"):
        load_dataset(tmp_path, classes="10")
    with pytest.raises(DataError, match="list of paths"):
        read_images(str(file), 3)


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **options)
    return path


def edit_tiff_tag(path, old, new):
    """Replace a (tag, value) of type SHORT in a little-endian TIFF."""
    old_entry, new_entry = (struct.pack("<HHIH", tag, 3, 1, value) for tag, value in (old, new))
    assert path.read_bytes().count(old_entry) == 1
    path.write_bytes(path.read_bytes().replace(old_entry, new_entry))


def write_png(path, channels, bit_depth, colour_type, transparency=None):
    """Write a PNG of any bit depth, which Pillow cannot."""
    height, width = channels[0].shape
    samples = np.stack(channels, axis=-1).reshape(height, -1, 1).astype(int)
    bits = (samples >> np.arange(bit_depth)[::-1] & 1).reshape(height, -1)
    chunks = {b"IHDR": struct.pack(">IIBB3x", width, height, bit_depth, colour_type)}
    if transparency is not None:
        chunks[b"tRNS"] = struct.pack(">H", transparency) * len(channels)
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + np.packbits(row).tobytes() for row in bits))
    chunks[b"IEND"] = b""
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in chunks.items():
        content += len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)
    path.write_bytes(content)
    return path


def assert_reads_as(path, expected, atol=1e-6, **options):
    np.testing.assert_allclose(read_images([path], (4, 6), **options)[0], expected, atol=atol)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize(("dtype", "max_value"), [(bool, 1), ("u1", 255), ("u2", 65535)])
def test_greyscale_tiff_of_any_depth_and_polarity(
    tmp_path, dtype, max_value, photometric, byteorder, compression
):
    levels = np.rint(PIXELS / 255 * max_value)
    stored = (max_value - levels if photometric == "miniswhite" else levels).astype(dtype)
    options = {"photometric": photometric, "byteorder": byteorder, "compression": compression}
    assert_reads_as(write_tiff(tmp_path / "a.tif", stored, **options), levels / max_value)


def test_12_bit_tiff_is_scaled_by_its_own_depth(tmp_path):
    levels = PIXELS.astype(int) * 16
    bits = levels[..., None] >> np.arange(12)[::-1] & 1
    path = write_tiff(tmp_path / "a.tif", np.packbits(bits).reshape(4, 9), byteorder="<")
    edit_tiff_tag(path, (ExifTags.Base.BitsPerSample, 8), (ExifTags.Base.BitsPerSample, 12))
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["ImageWidth"].overwrite(6)
    assert_reads_as(path, levels / 4095)


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("dtype", "factor"), [("u1", 1), ("u2", 257)])
def test_rgb_tiff_of_any_depth_and_layout(tmp_path, dtype, factor, planarconfig):
    stored = np.stack([PIXELS.astype(dtype) * factor] * 3, 0 if planarconfig == "separate" else -1)
    path = write_tiff(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=planarconfig)
    assert_reads_as(path, PIXELS / 255)


@pytest.mark.parametrize(("photometric", "channel_count"), [("minisblack", 1), ("rgb", 3)])
def test_premultiplied_alpha_is_not_applied_twice(tmp_path, photometric, channel_count):
    stored = np.dstack([PIXELS // 4] * channel_count + [np.full_like(PIXELS, 128)])
    options = {"photometric": photometric, "extrasamples": ["assocalpha"]}
    path = write_tiff(tmp_path / "a.tif", stored, **options)
    assert_reads_as(path, (PIXELS // 4 + 127) / 255, atol=1 / 255)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f4"])
def test_tiff_without_a_fixed_range_is_refused(tmp_path, dtype):
    path = write_tiff(tmp_path / "a.tif", (PIXELS // 2).astype(dtype))
    with pytest.raises(DataError, match=r"a\.tif: .*no fixed range"):
        read_images([path], 4)


def test_images_that_pillow_would_misread_are_refused(tmp_path):
    untagged = write_tiff(tmp_path / "untagged.tif", PIXELS, byteorder="<")
    tag = ExifTags.Base.PhotometricInterpretation
    edit_tiff_tag(untagged, (tag, 1), (ExifTags.Base.Thresholding, 1))
    options = {"photometric": "cielab", "planarconfig": "separate"}
    planar_lab = write_tiff(tmp_path / "lab.tif", np.stack([PIXELS] * 3), **options)
    keyed_rgb = write_png(tmp_path / "keyed.png", [PIXELS] * 3, 16, 2, transparency=95)
    causes = {
        untagged: "no PhotometricInterpretation tag",
        planar_lab: "CIELAB in separate planes",
        keyed_rgb: "transparent colour is not supported in 16-bit RGB",
    }
    for path, cause in causes.items():
        with pytest.raises(DataError, match=f"{path.name}: .*{cause}"):
            read_images([path], 4)


@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8, 16])
def test_greyscale_png_of_any_depth(tmp_path, bit_depth):
    max_value = 2**bit_depth - 1
    levels = np.rint(PIXELS / 255 * max_value)
    assert_reads_as(write_png(tmp_path / "a.png", [levels], bit_depth, 0), levels / max_value)
    key = int(levels[0, 1])
    path = write_png(tmp_path / "keyed.png", [levels], bit_depth, 0, transparency=key)
    assert_reads_as(path, np.where(levels == key, 1, levels / max_value))


@pytest.mark.parametrize("max_value", [15, 255, 1023, 65535])
def test_pgm_is_scaled_by_its_maximum_value(tmp_path, max_value):
    levels = np.rint(PIXELS / 255 * max_value).astype(">u2" if max_value > 255 else "u1")
    (tmp_path / "a.pgm").write_bytes(f"P5 6 4 {max_value}\n".encode() + levels.tobytes())
    assert_reads_as(tmp_path / "a.pgm", levels / max_value, atol=1e-4)


def test_pixel_max_sets_white_and_must_fit_the_file(tmp_path):
    Image.fromarray(PIXELS.astype(np.uint16) * 16).save(tmp_path / "12-bit.png")
    assert_reads_as(tmp_path / "12-bit.png", PIXELS / 255, pixel_max=4080)
    build_drawing(60, np.full_like(PIXELS, 255)).save(tmp_path / "dim.png")
    assert_reads_as(tmp_path / "dim.png", np.full((4, 6), 0.5), pixel_max=120)
    with pytest.raises(DataError, match="a pixel is 60, which is above pixel_max=16"):
        read_images([tmp_path / "dim.png"], 4, pixel_max=16)
    with pytest.raises(DataError, match="from 0 to 255, which excludes pixel_max=4095"):
        read_images([tmp_path / "dim.png"], 4, pixel_max=4095)


STROKE = 255 * np.eye(6, dtype=np.uint8)


def write_drawings(directory, inks, is_npz):
    """Write transparent drawings as training and test images. The last two are the test set."""
    drawings = [build_drawing(ink, STROKE) for ink in inks]
    labels = ["a", "b"] * (len(inks) // 2)
    if is_npz:
        arrays = {"x_train": drawings[:-2], "x_test": drawings[-2:]}
        np.savez(directory / "a.npz", **arrays, y_train=labels[:-2], y_test=labels[-2:])
        return
    for index, (drawing, label) in enumerate(zip(drawings, labels, strict=True)):
        parent = directory / ("train" if index < len(inks) - 2 else "test") / label
        parent.mkdir(parents=True, exist_ok=True)
        drawing.save(parent / f"{index}.png")


@pytest.mark.parametrize("is_npz", [False, True])
@pytest.mark.parametrize(
    ("inks", "background", "expected"),
    [
        ((255, 200, 180, 240), None, "black"),
        ((200, 180, 120, 255), None, "black"),
        ((0, 200, 120, 30), None, "white"),
        ((200, 180, 120, 150), None, "white"),
        ((200, 180, 120, 150), "black", "black"),
    ],
)
def test_all_images_of_a_dataset_share_one_background(tmp_path, is_npz, inks, background, expected):
    write_drawings(tmp_path, inks, is_npz)
    dataset = load_dataset(tmp_path, background=background)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    fill = 255 if expected == "white" else 0
    np.testing.assert_allclose(255 * images, [np.where(STROKE, ink, fill) for ink in inks], 1e-6)
    assert dataset.load_arguments["background"] == expected


@pytest.mark.parametrize("is_npz", [False, True])
def test_a_background_that_erases_an_image_is_refused(tmp_path, is_npz):
    write_drawings(tmp_path, (0, 120, 120, 255), is_npz)
    with pytest.raises(DataError, match=r"(0\.png|index 0): .*no background shows both"):
        load_dataset(tmp_path)
    with pytest.raises(DataError, match=r"(3\.png|index 1): .*blank with background='white'"):
        load_dataset(tmp_path, background="white")


def test_prediction_can_use_the_background_of_training(tmp_path):
    write_drawings(tmp_path, (255, 200, 180, 240), is_npz=False)
    dataset = load_dataset(tmp_path)
    files = list_image_files(tmp_path / "train")
    background = dataset.load_arguments["background"]
    np.testing.assert_array_equal(read_images(files, 6), dataset.train.images)
    (grey_drawing,) = read_images(files[1:], 6, background=background)
    np.testing.assert_array_equal(grey_drawing, dataset.train.images[1])


def test_a_fully_transparent_image_takes_the_background_of_the_others(tmp_path):
    build_drawing(255, STROKE).save(tmp_path / "a.png")
    build_drawing(255, 0 * STROKE).save(tmp_path / "b.png")
    assert not read_images(list_image_files(tmp_path), 4)[1].any()


def test_image_files_are_listed_recursively_and_once(tmp_path):
    write_class_directories(tmp_path, count=1)
    for name in ("z.png", "notes.txt", ".hidden.png", "cat/Thumbs.db"):
        (tmp_path / name).touch()
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    expected = [tmp_path / name for name in ("cat/0.png", "dog/0.png", "z.png")]
    assert list_image_files(tmp_path) == expected
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="empty: no images"):
        list_image_files(tmp_path / "empty")
