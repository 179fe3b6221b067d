title: Experiment 2 on RoboTwin, with 40 training tasks and 10 unseen ones
preset: paper
set:
  # The paper names place_burger_fries. The other nine are our choice; each has a similar task among the 40.
  data.split.test_tasks:
    - place_burger_fries
    - blocks_ranking_size
    - click_bell
    - handover_mic
    - move_pillbottle_pad
    - open_microwave
    - pick_diverse_bottles
    - place_dual_shoes
    - shake_bottle_horizontally
    - stack_bowls_three
arms: [none, cross_attention, adaln, mkai]
baseline: adaln
