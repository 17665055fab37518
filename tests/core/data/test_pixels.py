import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import Resize

from core.data.data_files import (
    COLOUR,
    GREY,
    assert_holds,
    codes,
    image_file,
    read,
    refused,
    zipped,
)


def upload(*files, suffix="png"):
    return {"a.zip": zipped({f"{n}/image.{suffix}": file for n, file in enumerate(files)})}


def with_alpha(image, alpha=255):
    return np.dstack([image, np.full(image.shape[:2], alpha, np.uint8)])


def tripled(grey):
    return np.stack([grey] * 3, axis=-1)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
@pytest.mark.parametrize("x", [GREY[:2], COLOUR[:2]], ids=["grey", "colour"])
def test_lossless_formats_give_their_pixels(format, x):
    files = [image_file(image, format, lossless=True) for image in x]

    assert_holds(read(upload(*files, suffix=format)), x, [0, 1])


def test_grey_beside_rgba_becomes_rgb():
    dataset = read(
        upload(image_file(GREY[0]), image_file(with_alpha(COLOUR[1])), image_file(GREY[2]))
    )

    assert_holds(dataset, np.stack([tripled(GREY[0]), COLOUR[1], tripled(GREY[2])]), [0, 1, 2])
    assert codes(dataset.info.repairs) == {"grey_to_colour", "alpha_dropped"}


def test_images_with_no_colour_stay_grey_however_stored():
    stored = [GREY[0], with_alpha(tripled(GREY[1])), with_alpha(GREY[2])]
    dataset = read(upload(*map(image_file, stored), image_file(GREY[3], "GIF")))

    assert_holds(dataset, GREY[:4], range(4))
    assert "stored_as_colour" in codes(dataset.info.repairs)


def test_real_transparency_is_a_warning():
    dataset = read(upload(image_file(with_alpha(COLOUR[0], alpha=0))))

    assert_holds(dataset, COLOUR[:1], [0])
    assert codes(dataset.info.warnings) == {"transparency"}


def test_a_palette_gives_colours_rather_than_indices():
    palette, indices = COLOUR[0].reshape(-1, 3), GREY[1] % 30
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())

    dataset = read(upload(image_file(image)))

    assert_holds(dataset, palette[indices][None], [0])
    assert codes(dataset.info.repairs) == {"palette"}


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_rather_than_clipped(format):
    deep = GREY[1].astype(np.uint16) * 256 + GREY[2]
    files = image_file(GREY[0]), image_file(deep, format), image_file(COLOUR[2])

    dataset = read(upload(*files))

    expected = [tripled(GREY[0]) / 255, tripled(deep) / 65535, COLOUR[2] / 255]
    assert_holds(dataset, np.array(expected, np.float32), [0, 1, 2])
    assert "sixteen_bit" in codes(dataset.info.repairs)


def test_sixteen_bits_that_are_barely_used_are_a_warning():
    dataset = read(upload(image_file(GREY[0].astype(np.uint16))))

    assert codes(dataset.info.warnings) == {"dim_sixteen_bit"}


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone(format, orientation, turns):
    # Flat 8×8 blocks pass through JPEG unchanged.
    upright = np.kron(GREY[0, :2, :3], np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[274] = orientation
    file = image_file(
        np.rot90(upright, turns),
        format,
        exif=exif,
        lossless=True,
        **({"quality": 100} if format == "JPEG" else {}),
    )

    dataset = read(upload(file))

    assert_holds(dataset, upright[None], [0])
    assert "exif_rotation" in codes(dataset.info.repairs)


def test_images_are_resized_only_on_request():
    images = [COLOUR[0], np.tile(COLOUR[1], (3, 2, 1))]
    files = upload(*map(image_file, images))

    refused(files, "mixed_sizes", "5×6", "15×12", "`resize`")
    dataset = read(files, resize="4,7")
    assert_holds(dataset, np.stack([Resize((4, 7))(Image.fromarray(i)) for i in images]), [0, 1])
    assert codes(dataset.info.repairs) == {"resized"}


def test_images_that_are_not_plain_rasters_are_refused():
    frames = image_file(GREY[0], "GIF", save_all=True, append_images=[Image.fromarray(GREY[1])])

    refused(upload(image_file(COLOUR[0], "EPS")), "unreadable_image", "0/image.png")
    refused(upload(image_file(COLOUR[0], "TGA"), suffix="tga"), "unreadable_image")
    refused(upload(frames), "unsupported_image", "frames")
    refused(upload(image_file(GREY[0].astype(np.float32), "TIFF")), "unsupported_image")
