"""Read what `torch.export.save` wrote, as data: no part of the file is run or unpickled."""
