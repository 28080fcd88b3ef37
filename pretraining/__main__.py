"""Train the miniature base models from scratch on the shape world. A VAE comes before its models.

On a GPU, where several can run at once:
python -m pretraining vae OUT --seconds 80
python -m pretraining sd15 OUT --seconds 400     # likewise sdxl and flux

On one CPU core, with a C++ compiler:
python -m pretraining qwen-vae OUT --seconds 500            # for anima and krea2
python -m pretraining flux-vae OUT --seconds 200 --batch 4  # for z-image and flux3
python -m pretraining rgba-vae OUT --seconds 330            # for qwen-image
python -m pretraining anima OUT --seconds 1100              # likewise krea2 and z-image
python -m pretraining flux3 OUT --seconds 1700
python -m pretraining qwen-image OUT --seconds 600
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from pretraining import clip_models, editing_models, pooling_vaes, qwen_models

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models = ["sd15", "sdxl", "flux", *qwen_models.MODELS, *editing_models.MODELS]
    parser.add_argument("part", choices=["vae", *pooling_vaes.VAES, *models])
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=400)
    parser.add_argument("--batch", type=int)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if args.part in pooling_vaes.VAES:
        pooling_vaes.train_vae(args.part, args.out, args.seconds, args.batch or 8)
    elif args.part in qwen_models.MODELS:
        qwen_models.train_family(args.part, args.out, args.seconds, args.batch or 48)
    elif args.part in editing_models.MODELS:
        editing_models.train_family(args.part, args.out, args.seconds, args.batch or 24)
    elif args.part == "vae":
        clip_models.train_vae(args.out, args.seconds, args.batch or 384)
    else:
        clip_models.train_family(args.part, args.out, args.seconds, args.batch or 384)
