"""`auto`, the default attack.

It searches for a perturbation d of the image x, with one family of searches for adversarially trained models and one
for undefended models. `search.py` orders the stages, and `planner.py` orders the query-based searches.

1. Transfer from surrogates, if there are any (`ensemble.py`, `gradient_ascent.py`, `transfer.py`). With G_i a
   surrogate's unit gradient and r the radius,

       m <- momentum m + G_i,    d <- project(d + step r m / mean |m|)

   Every few steps the running average of d is sent to the victim. If the first attempts fail, each surrogate is
   weighted by the loss decrease of a short ascent on that surrogate alone (`surrogate_weighting.py`).

2. Photometric transforms (`photometric_transforms.py`): brightness, blur, sharpening, contrast and tints, each
   projected into the ball. Then, if the transfer made progress, the victim's responses select among the gradients of
   individual surrogates.

3. Gaussian-process (GP) search (`gp_search.py`), for adversarially trained models, which are nearly linear inside the
   ball. A GP over d (`gaussian_process.py`, `gradient_prior.py`, `downsampled_grid.py`) models

       score-based       the margin m_c(d) to each runner-up class c       (`score_gp_search.py`, `margins.py`)
       decision-based    eps / r(d), r(d) the boundary distance along d    (`decision_gp_search.py`)

   With G the posterior mean gradient of the most promising output, and N a sample of its posterior error, the
   query direction is

       steepest(G + exploration N)

4. Block texture search (`block_texture_search.py`), for undefended models, which are sensitive to textures. It holds
   one d (`perturbation.py`) and proposes edits d', which an objective (`objectives.py`) accepts or reverts according to
   the improvement g. With L the goal's loss,

       score-based       g = L(x + d) - L(x + d'), at the radius eps
       decision-based    g = log r(d) - log r(d')

   Each cell c of a grid holds one pattern p (`patterns.py`) at an amplitude a[c, p]. The improvement is modeled
   (`improvement_model.py`) as g = sum w[c, p] (a' - a)[c, p], with the prior w ~ N(0, K_cells (x) K_patterns). Among
   the moves that fill a block with one pattern, it queries the one with the highest expected improvement,

       mu Phi(mu / s) + s phi(mu / s),    where g ~ N(mu, s^2) given the responses so far.

   When it stalls, local refinement (`local_refinement.py`) continues with small random patches. Their position,
   size, amplitude and pattern are each sampled in proportion to a power of their recent mean improvement.

A few diagnostic queries (`diagnostics.py`) decide what runs first. The GP search does if the image is small, or if
m(-d) - m(0) is approximately m(0) - m(d). Decision-based search does if the margin is discontinuous at the boundary.
The portfolio (`portfolio.py`) starts the other searches when the first one stalls, and gives each time slice to the
search with the lowest (remaining margin) / (recent improvement per query).

If the clean response does not list the target class, there is no loss at x. Then d is initialized from an initial image
of that class (`initial_image_search.py`), and local refinement, plus the GP search on a small image, reduces the
radius. If the scores do list the target class, that decision-based search is one member of the portfolio.

The `method` column calls the photometric transforms by their names, the GP search `fit`, the block texture search
`mosaic` and local refinement `ripples`. The suffix `on labels` means decision-based.

Constants are at the top of the module that uses them. Those of the block texture search were tuned on ImageNet images
at 224 px, and those of the GP search on two adversarially trained networks at 32 px.
"""
