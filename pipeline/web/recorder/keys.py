"""The keyboard. These are the keys of Craftax's own player."""

from ops.envs.settings import CLASSIC, FULL, GAMES

_SHARED = """
    q:noop w:up a:left s:down d:right Space:do Tab:sleep r:place_stone t:place_table f:place_furnace p:place_plant
"""
_FULL = """
    e:rest ,:ascend .:descend j:place_torch [:make_torch o:make_arrow i:shoot_arrow y:make_iron_armour
    u:make_diamond_armour m:read_book g:cast_fireball h:cast_iceball k:enchant_sword l:enchant_armour ;:enchant_bow
    z:drink_potion_red x:drink_potion_green c:drink_potion_blue v:drink_potion_pink b:drink_potion_cyan
    n:drink_potion_yellow ]:level_up_dexterity -:level_up_strength =:level_up_intelligence
"""
_MATERIALS = {CLASSIC: ("wood", "stone", "iron"), FULL: ("wood", "stone", "iron", "diamond")}


def keys_of(env_name: str) -> dict[str, str]:
    """By action."""
    game = GAMES[env_name].symbolic
    tools = [f"make_{material}_{tool}" for tool in ("pickaxe", "sword") for material in _MATERIALS[game]]
    pairs = [*_SHARED.split(), *(f"{number}:{tool}" for number, tool in enumerate(tools, start=1))]
    return {action: key for key, action in (pair.split(":") for pair in pairs + _FULL.split() * (game == FULL))}
