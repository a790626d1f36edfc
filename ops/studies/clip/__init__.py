"""The CLIP-PPO study asks whether aligning a policy with a frozen encoder makes it robust to disturbed frames.

An *aligned* arm has an extra loss, which pulls its latent towards a *target*: the encoder's embedding of the true
state. Its *permuted* control has the same loss, with targets that belong to other states.
"""
