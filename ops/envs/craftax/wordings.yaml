# Model-written, and fixed before any student was trained. Each goal is one of the game's achievements.
collect_wood:
  train: [Chop down a tree., Gather some wood., Get a log., Cut timber from the nearest tree., We need more lumber.,
    Go and fetch wood., Harvest a tree trunk., Bring back firewood.]
  test: [Fell an oak., Be a lumberjack for a moment., Hack at that pine until it falls., Stock up on logs.,
    Take some branches from the forest., Find me some planks., Do a bit of logging., Collect kindling from the trees.]
collect_drink:
  train: [Drink some water., Quench your thirst., Take a sip from the lake., Have a drink., Get yourself hydrated.,
    Find water and swallow some., You look thirsty., Go to the river for a gulp.]
  test: [Lap up some of the pond., Don't let yourself get dehydrated., Wet your parched throat., Slurp from the stream.,
    Time for a refreshing beverage., Top up your fluids., Have a mouthful of spring water., Guzzle from the shore.]
collect_sapling:
  train: [Find a sapling., Search the grass for a seedling., Pick up a young plant., Collect a seed., Forage for a sprout.,
    Pull a shoot out of the grass., Get another sapling., Look for seeds in the meadow.]
  test: [Rummage in the turf for a baby tree., Obtain a fresh seedling., Pluck a sprig from the lawn.,
    Hunt for something that could germinate., Gather green shoots., Dig up a little sprout.,
    Comb the field for saplings., Bring me a cutting from the weeds.]
collect_stone:
  train: [Mine some stone., Break a rock and take it., Collect cobblestone., Dig stone out of the hill., Get more rocks.,
    Quarry a block., Go mining for stone., Chip off a piece of the boulder.]
  test: [Excavate some granite., Gather rubble from the mountain., Smash a boulder and keep the pieces.,
    Extract rock from the cliff., Do some quarrying., Stock up on stones., Hew a chunk of limestone.,
    Fetch a few pebbles from the crag.]
place_table:
  train: [Place a table., Set up a workbench., Put down a crafting table., Build a work surface., We need a bench to craft on.,
    Assemble a table here., Make yourself a crafting station., Install a desk.]
  test: [Erect a carpenter's bench., Put together a worktop., Furnish this spot with a table., Open a small workshop.,
    Knock up a trestle to work at., Lay out a counter for your tools., Construct a workstation.,
    Give yourself a tabletop.]
place_plant:
  train: [Plant your sapling., Put the seedling in the ground., Sow a seed., Start a garden., Grow a plant here.,
    Bury the sprout in the soil., Do some farming., Place a plant on the grass.]
  test: [Cultivate a crop., Let your shoot take root., Try your hand at gardening., Bed the young tree into the earth.,
    Begin a vegetable patch., Set the seed into the dirt to germinate., Raise something green., Establish an orchard.]
place_stone:
  train: [Place a stone., Put down a rock., Build a wall., Block the way with stone., Lay a stone block.,
    Drop a boulder in front of you., Make a barrier., Set a cobblestone on the ground.]
  test: [Erect a barricade., Deposit your rock here., Seal off the path., Lay the first brick of a fort.,
    Leave a slab of granite ahead., Put up an obstacle., Wall yourself in., Position a stone before you.]
place_furnace:
  train: [Place a furnace., Build an oven., Set up a smelter., Put down a forge., We need something to melt ore in.,
    Make a kiln., Install a stove., Construct a place for a hot fire.]
  test: [Erect a foundry., Get ready to smelt iron., Assemble a hearth., Put up a blast furnace., Give yourself a fireplace.,
    Prepare somewhere to heat metal., Lay out a blacksmith's forge., Rig up a burner.]
make_wood_pickaxe:
  train: [Make a wooden pickaxe., Craft a pick from wood., Carve a mining tool out of timber., You need a wood pickaxe.,
    Build a digging tool with your logs., Turn lumber into a pick., Get yourself a pickaxe made of planks.,
    Fashion a wooden tool for mining.]
  test: [Whittle a pickaxe., Produce an oak mattock., Shape a branch into a miner's pick., Create a timber pickaxe.,
    Use your wood for something to dig with., Put together a pine pick., Equip a miner with a wooden implement.,
    A pickaxe of sticks would be handy.]
make_stone_pickaxe:
  train: [Make a stone pickaxe., Craft a pick from rock., Chisel a mining tool out of stone., You need a stone pickaxe.,
    Build a digging tool with your cobblestone., Turn a rock into a pick., Get yourself a pickaxe made of stones.,
    Fashion a rocky tool for mining.]
  test: [Knap a flint pickaxe., Produce a granite mattock., Shape a boulder into a miner's pick., Create a slate pickaxe.,
    Use your stone for something to dig with., Put together a basalt pick., Equip a miner with a stone implement.,
    A pickaxe of pebbles would be handy.]
make_wood_sword:
  train: [Make a wooden sword., Craft a blade from wood., Carve a weapon out of timber., You need a wood sword.,
    Build a fighting tool with your logs., Turn lumber into a blade., Get yourself a sword made of planks.,
    Fashion a wooden weapon for combat.]
  test: [Whittle a sword., Produce an oak sabre., Shape a branch into a warrior's blade., Create a timber dagger.,
    Use your wood for something to fight with., Put together a pine cutlass., Arm a knight with a wooden weapon.,
    A sword of sticks would be handy.]
make_stone_sword:
  train: [Make a stone sword., Craft a blade from rock., Chisel a weapon out of stone., You need a stone sword.,
    Build a fighting tool with your cobblestone., Turn a rock into a blade., Get yourself a sword made of stones.,
    Fashion a rocky weapon for combat.]
  test: [Knap a flint sword., Produce a granite sabre., Shape a boulder into a warrior's blade., Create a slate dagger.,
    Use your stone for something to fight with., Put together a basalt cutlass., Arm a knight with a stone weapon.,
    A sword of pebbles would be handy.]
