"""usage: conda_create.py FOLDER PACKAGE...

Installs conda-forge's packages in a folder, for a machine without micromamba.
"""

import asyncio
import sys

import rattler


async def create(folder, *packages):
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=host)
    await rattler.install(records, folder, show_progress=False)


asyncio.run(create(*sys.argv[1:]))
