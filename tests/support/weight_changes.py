"""The least that can change in a file: one bit, with its size and its times kept."""

import os
import shutil


def rewrite_in_place(path):
    before = path.stat()
    with path.open("r+b") as file:
        last = os.pread(file.fileno(), 1, before.st_size - 2)[0]
        os.pwrite(file.fileno(), bytes([last ^ 1]), before.st_size - 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    other = shutil.copy2(path, path.with_name("other"))
    rewrite_in_place(other)
    other.replace(path)


def download_again(path):
    shutil.copy(path, path.with_name("other")).replace(path)


# Each moves a file's stamp, and leaves its bytes.
TOUCHES = os.utime, lambda path: path.chmod(0o400), download_again
