"""The architectures whose quantized folders transformers 5.27 cannot load as they are.

`tests/checkpoints/peers/survey.py` finds them, with a tiny random model of each.
"""

# These touch a layer's weight as they start, or rename layers past recognition. They load from
# compressed-tensors if the config has transformers decode every weight first.
NEED_DECODING = frozenset(
    """
    align altclip axk2 bark bridgetower chinese_clip chinese_clip_vision_model clap clipseg
    ctrl cvt data2vec-audio deepseek_v4 ergo falcon falcon_mamba fastspeech2_conformer
    fastspeech2_conformer_with_hifigan gpt_bigcode granite_speech5_ctc grounding-dino
    groupvit hiera ibert ijepa kosmos-2 liquid_codec longt5 mamba mamba2 mask2former mgp-str
    mlcd mlcd_vision_model mm-grounding-dino modernbert modernbert-decoder modernvbert mt5
    nanochat neucodec oneformer owlv2 owlvit pe_audio phi4_multimodal pi05 pix2struct pvt
    pvt_v2 recurrent_gemma rwkv sam3_lite_text sam3_lite_text_text_model seggpt siglip
    siglip2 switch_transformers t5 t5gemma t5gemma2 timesformer tipsv2_text_model udop
    ultravbert umt5 unispeech unispeech-sat videoprism videoprism_vision_model vjepa2
    wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm xclip xcodec xcodec2 xlstm
    """.split()  # noqa: SIM905
)

# The same, but only if the vision tower, which is of one of these kinds, has packed weights.
TOWERS = frozenset(("siglip_vision_model", "siglip2_vision_model"))

# These load in neither way.
UNREADABLE = frozenset(
    """
    bailing_hybrid d_fine deimv2 kimi_linear nemotron_h_omni olmo_hybrid ovis2_5
    pp_doclayout_v3 pp_doclayout_v4 radio rt_detr rt_detr_v2 unlimited_ocr
    """.split()  # noqa: SIM905
)

# From Quark's layout, these load without an error and compute something else.
MISREAD_FROM_QUARK = frozenset(
    ("hrm_text", "longt5", "mt5", "qianfan_ocr", "switch_transformers", "t5", "t5gemma", "umt5")
)
