"""Pixels with their depth, and readers for the image files that Pillow would cut to 8 bits or misread."""

from __future__ import annotations

import re
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)  # TIFF's photometric interpretations
_PREMULTIPLIED, _ALPHA = 1, 2  # and its kinds of extra sample
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s")


class Depth(NamedTuple):
    """Which values are black and white."""

    name: str
    dtype: str  # that holds the values as they are stored
    black: float
    white: float


def depth_of(dtype: np.dtype, bits: int) -> Depth:
    if dtype.kind == "f":
        return Depth("floats", "float32", 0, 1)
    if bits > 16:  # programs save their default integers so, and no camera fills them
        return Depth(f"{bits} bits", "float32", 0, 2**16 - 1)
    if dtype.kind == "i":
        return Depth(f"{bits} signed bits", "float32", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return Depth(f"{bits} bits", "uint8" if bits <= 8 else "uint16", 0, 2**bits - 1)


BYTES = depth_of(np.dtype("uint8"), 8)


class Picture(NamedTuple):
    pixels: np.ndarray  # height x width x channels
    depth: Depth

    def scaled_to(self, depth: Depth) -> Picture:
        """The same picture at a depth of unsigned integers."""
        if depth == self.depth:
            return self
        black, white = self.depth.black, self.depth.white
        if not black <= self.pixels.min() <= self.pixels.max() <= white:
            raise OSError(f"its values lie outside {black} to {white}, so it is not known which is white")
        values = (self.pixels.astype(np.float64) - black) * (depth.white / (white - black))
        return Picture(values.round().astype(depth.dtype), depth)


def is_tiff(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def tiff_samples(file: BinaryIO) -> tuple[Picture, int] | None:
    """A grey or RGB TIFF's picture and orientation. None for palettes, inks and under 8 bits, which are Pillow's."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = _only_page(tiff)
        bits = page.bitspersample
        if page.photometric > _RGB or isinstance(bits, tuple) or bits < 8:
            if np.max(bits) > 8 and page.photometric != _PALETTE:
                raise OSError(f"it has {bits} bits, which can be kept only for grey and RGB")
            return None
        if page.imagelength * page.imagewidth > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise OSError(f"it has {page.imagelength * page.imagewidth:,} pixels, which is too many")
        _require_grey_or_rgb(page)
        planes = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]  # planes x height x width x samples
        orientation = page.tags.valueof("Orientation", 1)
    values, depth = np.concatenate(list(planes), axis=2), depth_of(planes.dtype, bits)
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if page.photometric == _WHITE_IS_ZERO:
        colours[...] = depth.black + depth.white - colours
    return _on_white(Picture(values, depth), _PREMULTIPLIED in page.extrasamples), orientation


def _only_page(tiff: Any) -> Any:
    """A TIFF's one page. Thumbnails, the levels of a pyramid and masks are no pages of their own."""
    pages = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)] or [tiff.pages[0]]
    count = max(sum(page.imagedepth for page in pages), (tiff.imagej_metadata or {}).get("images", 1))
    if tiff.is_shaped:  # tifffile's own stacks may have one directory for all pages
        count = max(count, tiff.series[0].size // pages[0].size)
    if count > 1:
        raise OSError(f"it has {count:,} pages, and a row is one image. Save each page as a file")
    return pages[0]


def _require_grey_or_rgb(page: Any) -> None:
    has_alpha = page.samplesperpixel in (2, 4) and bool({_PREMULTIPLIED, _ALPHA} & set(page.extrasamples[-1:]))
    if page.samplesperpixel - has_alpha not in (1, 3):
        raise OSError(f"it has {page.samplesperpixel} channels that aren't grey or RGB. Write it with gpuslab.create")
    if page.dtype is None or page.dtype.kind not in "uif":
        raise OSError("its samples are no real numbers")


def deep_samples(file: BinaryIO, format: str | None) -> Picture | None:
    """The picture in a file of one of Pillow's formats, if it has more than 8 bits."""
    if format not in ("PNG", "JPEG2000", "AVIF", "PPM"):
        return None
    file.seek(0)
    content = file.read(32 if format == "PNG" else -1)
    bits = _bits(content, format)
    if bits <= 8:
        return None
    import imagecodecs

    decode = {"PNG": imagecodecs.png_decode, "JPEG2000": imagecodecs.jpeg2k_decode, "AVIF": imagecodecs.avif_decode}
    values = np.atleast_3d(decode.get(format, _netpbm_decode)(content + file.read()))
    depth = depth_of(values.dtype, bits)
    if (header := _NETPBM_HEADER.match(content)) and (white := int(header[4])) != depth.white:
        depth = depth._replace(name=f"values up to {white:,}", white=white)
    return _on_white(Picture(values, depth))


def _bits(content: bytes, format: str) -> int:
    if format == "PNG":
        return content[24]
    if format == "JPEG2000":  # the first component's, in the segment SIZ
        return (content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1
    if format == "AVIF":  # the flags high_bitdepth and twelve_bit
        return {0x40: 10, 0x60: 12}.get(content[content.index(b"av1C") + 6] & 0x60, 8)
    header = _NETPBM_HEADER.match(content)
    return int(header[4]).bit_length() if header else 1


def _netpbm_decode(content: bytes) -> np.ndarray:
    header: Any = _NETPBM_HEADER.match(content)
    kind, width, height, _ = map(int, header.groups())
    shape, body = (height, width, 3 if kind in (3, 6) else 1), content[header.end() :]
    values = np.array(list(map(int, body.split()))) if kind < 5 else np.frombuffer(body, ">u2", np.prod(shape))
    return values.astype(np.uint16).reshape(shape)


def _on_white(picture: Picture, is_premultiplied: bool = False) -> Picture:
    """The picture without its alpha channel, in its depth's dtype."""
    values, depth = picture
    if values.shape[2] in (2, 4):
        colours, opacity = values[..., :-1], values[..., -1:] / depth.white
        values = (colours if is_premultiplied else colours * opacity) + depth.white * (1 - opacity)
        values = values if depth.dtype == "float32" else values.round().clip(0, depth.white)
    if values.dtype.kind in "iu" and values.itemsize > 2 and (values.astype(np.float32) != values).any():
        raise OSError("it has integers that float32 would round. Write it with gpuslab.create")
    with np.errstate(over="raise"):
        return Picture(values.astype(depth.dtype, copy=False), depth)
