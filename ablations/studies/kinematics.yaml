title: what is computed, and what is learned
# Each control is run with and without the pixel head. head_alone has the warp and the head, but no transformer.
arms:
  - cross_attention
  - {name: cross_attention_head, scheme: cross_attention, set: {model.head: true}}
  - mkai
  - {name: mkai_head, scheme: mkai, set: {model.head: true}}
  - perspective
  - {name: perspective_head, scheme: perspective, set: {model.head: true}}
  - {name: warp, scheme: warp_residual, set: {model.head: false}}
  - warp_residual
  - {name: head_alone, scheme: warp_residual, set: {model.head_only: true}}
set:
  metrics.test: [psnr, ssim, lpips, track_error, object_iou]
baseline: perspective
