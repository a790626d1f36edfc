site_name: Craftline
use_directory_urls: false # so that the built pages also work as plain files
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site; Pygments colours the code instead
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - sane_lists

# With --strict, each of these fails the build, as a link to a missing page does. With --quiet, none does.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Index: index.md
  - Start:
      - start/tutorial.md
      - start/migrating.md
  - How to:
      - how-to/experiments.md
      - how-to/models.md
      - how-to/labelling.md
      - how-to/learners.md
      - how-to/games.md
      - how-to/instructions.md
      - how-to/steering.md
      - how-to/comparing.md
      - how-to/runs.md
      - how-to/deciding.md
      - how-to/ablations.md
      - how-to/publishing.md
      - how-to/agents.md
      - how-to/playing.md
      - how-to/importing.md
      - how-to/data.md
      - how-to/ui.md
      - how-to/mlflow.md
      - how-to/workers.md
      - how-to/cluster.md
      - how-to/skills.md
      - how-to/clip.md
      - how-to/preferences.md
      - how-to/extending.md
      - how-to/add-an-arm.md
      - how-to/add-a-study.md
  - Concepts:
      - concepts/main-study.md
      - concepts/verdict.md
      - concepts/scene-study.md
      - concepts/fingerprints.md
      - concepts/skills-study.md
      - concepts/clip-study.md
      - concepts/preferences-study.md
      - concepts/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/python.md
      - reference/server.md
      - reference/settings.md
      - reference/presets.md
      - reference/networks.md
      - reference/store.md
      - reference/reports.md
      - reference/results.md
      - reference/performance.md
      - reference/reliability.md
