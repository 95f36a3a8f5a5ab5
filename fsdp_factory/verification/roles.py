"""What the numbers in a config stand for, going by their names. The first pattern that fits decides.

A wrong guess is harmless: a shrunk config counts only once plain transformers has run it.
"""

import enum
import re


class Role(enum.Enum):
    KEPT = r"patch_size|head.*mult|seed|_iters|mel_bins|type_vocab_size|num_labels|.*_window_layers"
    INDEXER_HEADS = r"index.*heads"
    """Kept: with few, scores tie at zero, and which tokens win then depends on the padding."""
    TOKEN = r"(.*_)?token_(ids?|index)|.*_token|(pad|bos|eos|unk|mask)_index"
    VOCABULARY = r".*vocab(_size.*)?"
    LAYERS = r"(.*_)?num_hidden_layers|(n|num|(num_)?(en|de)coder)_layers?|depth|num_blocks"
    STAGE_DEPTHS = r"depths"
    SHARED_LAYERS = r"num_kv_shared_layers"
    HIDDEN = r"hidden_size|d_model|n_embd|emb_dim|dim"
    CHOSEN_EXPERTS = r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k(_experts)?|num_selected_experts"
    EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num"
    EXPERT_GROUPS = r"n_group|num_expert_groups?"
    CHOSEN_GROUPS = r"topk_group"
    HEADS = r"(?!.*ngram).*(heads(_per_layer)?|n_head|num_query_groups|n_?groups)"
    HEAD_WIDTH = r".*(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|rotary_dim"
    WINDOW = (
        r".*window(_size|_len)?|(?!audio|conf).*chunk_(size|length)|local_attention|rel_extent"
        r"|index(er)?_(topk|budget|num_local_tokens)"
    )
    STATE = r".*(d_state|state_size)|codebook_size"
    POSITIONS = r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx"
    FRAMES = r"max_source_positions"
    IMAGE = r"image_size"
    IMAGE_TOKENS = r"mm_tokens_per_image|image_seq_length"
    WIDTH = (
        r".*(hidden|intermediate|embedding|forward)_size.*|.*(_dim|rank|_width|_ssm)|d_?ff|dim_ff|[dn]_inner"
    )


def role_of(name: str) -> Role:
    return next((role for role in Role if re.fullmatch(role.value, name)), Role.KEPT)
