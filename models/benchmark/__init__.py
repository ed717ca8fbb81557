"""The 20 mechanisms of DP-Sniper's benchmark (Bichsel, Steffen, Bogunovic and Vechev 2021).

Each claims ε = 0.1, or its true ε where it takes none. Nine of the claims are false.
"""
