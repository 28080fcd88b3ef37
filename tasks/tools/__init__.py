"""The work behind `init`, `inspect`, `sample` and `doctor`, which run no flow."""
