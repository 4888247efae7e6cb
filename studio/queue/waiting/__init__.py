"""Workers that are started before their jobs: when one is needed, who keeps them, and what others see."""
